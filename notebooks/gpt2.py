"""The notebooks' language model: distilgpt2 (Hugging Face, Apache 2.0 licence), in Flax NNX."""

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

MODEL = "distilbert/distilgpt2"


class GPT2(nnx.Module):
    """Six blocks of twelve heads, with the weights under the names that the checkpoint gives them."""

    def __init__(self, path):
        with safe_open(path, "numpy") as file:
            names = [name for name in file.offset_keys() if not name.endswith(".attn.bias")]
            self.weights = nnx.Dict(
                {n.removeprefix("transformer."): nnx.Param(jnp.array(file.get_tensor(n))) for n in names}
            )

    def dense(self, name, x):
        return x @ self.weights[f"{name}.weight"][...] + self.weights[f"{name}.bias"][None, None]

    def norm(self, name, x):
        x = jax.nn.standardize(x) * self.weights[f"{name}.weight"][None, None]
        return x + self.weights[f"{name}.bias"][None, None]

    def states(self, tokens):
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][None, : tokens.shape[1]]
        for block in (f"h.{i}" for i in range(6)):
            heads = self.dense(f"{block}.attn.c_attn", self.norm(f"{block}.ln_1", x))
            heads = jnp.split(heads.reshape(*tokens.shape, 36, 64), 3, axis=2)
            mixed = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
            x += self.dense(f"{block}.attn.c_proj", mixed)
            hidden = jax.nn.gelu(self.dense(f"{block}.mlp.c_fc", self.norm(f"{block}.ln_2", x)))
            x += self.dense(f"{block}.mlp.c_proj", hidden)
        return self.norm("ln_f", x)

    def logits(self, states):
        return states @ self.weights["wte.weight"][...].T

    def __call__(self, tokens):
        return self.logits(self.states(tokens))


def load():
    """The model and its tokenizer. The first call downloads 350 MB."""
    model = GPT2(hf_hub_download(MODEL, "model.safetensors"))
    return model, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
