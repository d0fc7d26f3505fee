"""A pretrained Hugging Face encoder with its base frozen. Only the LoRA adapters and a small head train and travel."""

from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModel


class Classifier(nn.Module):
    def __init__(self, outputs: int, pretrained: str, rank: int = 4) -> None:
        super().__init__()
        base = AutoModel.from_pretrained(pretrained, attn_implementation="eager", add_pooling_layer=False)
        self.encoder = get_peft_model(base, LoraConfig(r=rank, lora_alpha=rank, target_modules=["query", "value"]))
        self.head = nn.Linear(base.config.hidden_size, outputs)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        # Given in full, the mask is used as it is. Otherwise its values are looked at, which rules out the fast path.
        hidden = (1.0 - attention_mask[:, None, None, :]).expand(-1, 1, input_ids.shape[1], -1) * -1e9
        states = self.encoder(input_ids=input_ids, attention_mask=hidden).last_hidden_state
        return self.head((states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True))
