"""Export OpenAI's GPT-2 large (MIT licence) with PyTorch. `scale.py` runs this in an environment that has it."""

import sys

import torch
from transformers import AutoModel


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained("openai-community/gpt2-large", dtype=torch.float32)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, use_cache=False).last_hidden_state


if __name__ == "__main__":
    torch.onnx.export(Encoder().eval(), (torch.arange(16)[None],), sys.argv[1], output_names=["hidden"])
