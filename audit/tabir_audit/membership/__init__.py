"""Membership inference: from the final model, was this record trained on?"""
