import pytest
import torch

from support.federation import train
from support.jobs import MASKED, make_job
from tabir_core.data.records import TensorRecords

CODE = """
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(4, 8), nn.LSTM(8, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0][:, -1])

class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place, self.head = nn.Embedding(4, 16), nn.Embedding(5, 16), nn.Linear(16, 4)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)

    def forward(self, tokens):
        places = self.place(torch.arange(5, device=tokens.device))
        return self.head(self.block(self.embed(tokens) + places)[:, -1])
"""


def sequences(rows, seed):
    """The label is the token before the last, so a model must carry it across a step."""
    tokens = torch.randint(4, (rows, 5), generator=torch.Generator().manual_seed(seed))
    return TensorRecords(tokens, tokens[:, -2].clone())


@pytest.mark.parametrize("model", ["Recurrent", "Transformer"])
def test_a_sequence_model_learns_privately_on_the_batched_path(tmp_path, caplog, device, model):
    job = make_job(
        tmp_path,
        CODE,
        model={"factory": f"own.py:{model}"},
        data={"shape": [5], "classes": 4},
        training={"rounds": 50, "optimizer": "adam", "learning_rate": 0.03, "eval_every": 50},
        privacy={"mode": "shared", "sample_rate": 0.05, "epsilon": 8.0},
        aggregation=MASKED,
    )
    federation = train(
        job, [sequences(3000, seed) for seed in range(3)], tmp_path, test=sequences(500, 9), device=device
    )

    assert federation.rounds()[-1]["metrics"]["accuracy"] > 0.6  # chance is 0.25, and the noise has a long tail
    assert "one record at a time" not in caplog.text
