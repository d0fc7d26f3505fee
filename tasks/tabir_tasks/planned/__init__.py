"""Planned training: a model that needs no tuning, for a job that names no `model.factory`.

The model is additive in the columns, with a few products of two columns, and linear in an encoder's features. Every
round releases one sum over all records, with sensitivity 1. The stages follow from the job alone. Whatever depends on
the sites' counts or on earlier rounds is chosen by the coordinator and broadcast, and no broadcast can raise a
record's part in a sum.
"""
