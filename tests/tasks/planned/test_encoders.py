import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import tabir as api
from support.audits import digits
from support.commands import tabir
from support.jobs import save
from support.patients import started
from tabir_core.job.job import Job
from tabir_ingest.packed_text import MOST_BYTES, pack_texts, unpack_texts
from tabir_tasks.planned.encoder import Encoder
from tabir_tasks.planned.placement import in_fixed_places
from tabir_tasks.planned.scattering import Scattering
from tabir_tasks.registry import builder_for

WORDS = ["good", "fine", "bad", "poor", "the", "food", "was", "and"]
CPU = torch.device("cpu")


def tiny_encoder(folder, seed=0):
    from transformers import BertConfig, BertModel, BertTokenizerFast

    torch.manual_seed(seed)
    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(folder)
    BertTokenizerFast(vocab=vocabulary).save_pretrained(folder)


def reviews(rows, seed=0):
    rng = np.random.default_rng(seed)
    likes = rng.integers(2, size=rows)
    texts = [" ".join([*rng.choice(WORDS[4:], 8), *rng.choice(WORDS[2 - 2 * own : 4 - 2 * own], 5)]) for own in likes]
    return pd.DataFrame({"review": texts, "outcome": np.where(likes, "yes", "no")})


def array_job(tmp_path, code):
    (tmp_path / "own.py").write_text(f"import torch\n{code}")
    content = {"data": {"shape": [6], "classes": 2}, "model": {"features": "own.py:encode"}, "federation": {"sites": 3}}
    return Job.of(content, tmp_path / "job.toml")


def test_texts_come_back_as_they_were_packed():
    texts = ["", "Zürich 日本語 🙂", "a" * (MOST_BYTES - 1) + "é"]

    assert unpack_texts(pack_texts(texts)) == [*texts[:2], "a" * (MOST_BYTES - 1)]


def test_a_table_of_text_is_drafted_trained_and_predicted_with_a_hugging_face_encoder(tmp_path):
    reviews(2000).to_csv(data := tmp_path / "reviews.csv", index=False)
    (new := reviews(200, seed=1))[["review"]].to_csv(tmp_path / "new.csv", index=False)
    job, run = started(tmp_path / "study", data), tmp_path / "run"
    tiny_encoder(tmp_path / "tiny")
    assert 'type = "text"' in (job.parent / "schema.toml").read_text() and "hf:" in job.read_text()

    result = tabir("simulate", job, "--data", data, "--set", f"model.features=hf:{tmp_path / 'tiny'}", "--out", run)
    assert result.status == 0 and result.err.count("Computing the features") == 3, result.err
    assert tabir("predict", run, tmp_path / "new.csv", "--out", tmp_path / "out.csv").status == 0
    assert (pd.read_csv(tmp_path / "out.csv").outcome == new.outcome).mean() > 0.9

    stored = (run / "job.toml").read_text()
    tiny_encoder(run / "planted")
    (run / "job.toml").write_text(stored.replace(str(tmp_path / "tiny"), "planted"))
    assert "Pass --job" in tabir("predict", run, tmp_path / "new.csv", "--out", tmp_path / "other.csv").err

    (run / "job.toml").write_text(stored)
    tiny_encoder(tmp_path / "tiny", seed=1)
    result = tabir("predict", run, tmp_path / "new.csv", "--out", tmp_path / "other.csv")
    assert result.status == 2 and "the encoder" in result.err


def test_a_texts_features_are_its_mean_state_whatever_texts_are_beside_it(tmp_path, device):
    from transformers import AutoModel, AutoTokenizer

    reviews(100).to_csv(tmp_path / "reviews.csv", index=False)
    job = Job.load(started(tmp_path, tmp_path / "reviews.csv"))
    tiny_encoder(tmp_path / "tiny")
    encoder, texts = Encoder(job, "hf:tiny", torch.device(device)), ["good food", "", "bad " * 400, "the"]
    tokens = AutoTokenizer.from_pretrained(tmp_path / "tiny")(texts[0], return_tensors="pt")
    expected = AutoModel.from_pretrained(tmp_path / "tiny")(**tokens).last_hidden_state.mean(1)

    assert_close(encoder(pack_texts(texts))[:1], expected / expected.norm(), atol=1e-4, rtol=0)
    assert torch.equal(encoder(pack_texts(texts[::-1]))[-1:], encoder(pack_texts(texts[:1])))


def test_images_are_scattered_by_default_and_scored_at_the_sites(tmp_path):
    data, run = save(tmp_path / "train.npz", digits(0, 1500)), tmp_path / "run"
    test = save(tmp_path / "test.npz", digits(1500, 1797))
    assert tabir("init", tmp_path, "--data", data).status == 0
    options = ["--set", "privacy.epsilon=8", "--set", "data.holdout=0.1"]
    result = tabir("simulate", tmp_path / "job.toml", "--data", data, "--test", test, *options, "--out", run)
    assert result.status == 0, result.err
    assert tabir("predict", run, test, "--out", tmp_path / "out.csv").status == 0

    summary = json.loads((run / "summary.json").read_text())
    right = pd.read_csv(tmp_path / "out.csv").prediction == np.load(test)["y"]
    assert right.mean() == pytest.approx(summary["metrics"]["accuracy"], abs=0.005) and right.mean() > 0.7
    assert summary["site_scores"]


def test_scattering_changes_little_when_an_image_shifts_and_much_when_it_turns(device):
    stripes = torch.sin(torch.arange(33.0) * 1.2).expand(32, -1)
    images = torch.stack([stripes[:, :32], stripes[:, 1:], stripes[:, :32].T])[:, None] + 0.01 * torch.randn(32, 32)
    image, shifted, turned = Scattering((1, 32, 32), torch.device(device))(images.to(device)).cpu()

    assert image.shape == (81 * 7 * 7,)
    assert (shifted - image).norm() < 0.4 * (turned - image).norm()


@pytest.mark.parametrize(
    "code",
    [
        "def encode(x): return torch.cat([x, x.mean(0, keepdim=True).expand_as(x)], 1)",
        "def encode(x): return torch.from_numpy(x.numpy() + x.numpy().sum(0))",
        "import numpy\ndef encode(x): return x.numpy() + numpy.random.rand() + torch.rand(1).item()",
        "seen = [0]\ndef encode(x):\n    seen[0] += float(x.sum())\n    return x + seen[0]",
    ],
)
def test_the_users_own_encoder_cannot_mix_records_or_keep_one_for_the_next(tmp_path, code):
    encoder, rows = Encoder(array_job(tmp_path, code), "own.py:encode", CPU), torch.randn(300, 6)

    assert_close(encoder(rows)[1:], encoder(rows[1:]), atol=1e-6, rtol=0)
    assert (encoder(1e30 * rows).double().norm(dim=1) <= 1).all()


def test_text_without_an_encoder_and_an_encoder_without_text_are_refused(tmp_path, study):
    reviews(100).to_csv(tmp_path / "reviews.csv", index=False)
    job = Job.load(started(tmp_path / "text", tmp_path / "reviews.csv"))

    with pytest.raises(api.InputError, match="must name an encoder"):
        builder_for(job.changed(model={"features": None}))
    with pytest.raises(api.InputError, match="the schema has none"):
        builder_for(Job.load(study.write("ill", rows=20, model={"features": "scattering"})))


def test_one_image_more_changes_no_bit_of_the_others_features(tmp_path, device):
    job = Job.of({"data": {"shape": [28, 28], "classes": 2}, "federation": {"sites": 3}}, tmp_path / "job.toml")
    encoder, images = Encoder(job, "scattering", torch.device(device)), torch.rand(101, 28, 28)

    assert torch.equal(encoder(images)[1:], encoder(images[1:]))


def test_equal_records_are_encoded_once():
    passes = []
    found = in_fixed_places(lambda rows: passes.append(rows) or 2 * rows, torch.ones(500, 3), 8, CPU)

    assert len(passes) == 1 and torch.equal(found, torch.full((500, 3), 2.0))


def test_no_text_is_too_long_or_too_strange_for_the_encoder(tmp_path):
    from transformers import BertConfig, BertModel

    reviews(100).to_csv(tmp_path / "reviews.csv", index=False)
    job = Job.load(started(tmp_path, tmp_path / "reviews.csv"))
    tiny_encoder(tmp_path / "tiny")
    config = BertConfig.from_pretrained(tmp_path / "tiny", max_position_embeddings=40, vocab_size=8)
    BertModel(config).save_pretrained(tmp_path / "tiny")
    features = Encoder(job, "hf:tiny", CPU)(pack_texts(["bad " * 300, "food and"]))

    assert_close(features.norm(dim=1), torch.ones(2))


@pytest.mark.parametrize("shape", [[12, 12], [3, 12, 12], [12, 12, 3]])
def test_an_images_features_are_its_mean_state_in_a_hugging_face_model(tmp_path, shape, device):
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    (model := ViTModel(ViTConfig(image_size=12, patch_size=4, **sizes)).eval()).save_pretrained(tmp_path / "tiny")
    ViTImageProcessor(size={"height": 12, "width": 12}).save_pretrained(tmp_path / "tiny")
    content = {"data": {"shape": shape, "classes": 2, "range": [0, 255]}, "federation": {"sites": 3}}
    encoder = Encoder(Job.of(content, tmp_path / "job.toml"), "hf:tiny", torch.device(device))
    images = torch.randint(256, (5, *shape))
    channels_first = images.movedim(-1, 1) if shape[-1] == 3 else images.reshape(5, -1, 12, 12).expand(-1, 3, -1, -1)
    expected = model(channels_first / 127.5 - 1).last_hidden_state.mean(1)

    assert_close(encoder(images), expected / expected.norm(dim=1, keepdim=True), atol=1e-3, rtol=0)
