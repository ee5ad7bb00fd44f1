"""Train a small Native Sparse Attention model to follow links that lie far outside its window.

A prompt is filler with the links "a -> b" of a random cycle scattered through it. Given a first node, the
model must traverse the cycle: each generated token is the key of its next lookup.

    python examples/nsa_retrieval.py --plot nsa_blocks.png
"""

import argparse
from dataclasses import dataclass

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor, nn

from treadle import nsa

NODES = 32
LINKS = 16  # in one prompt
FILLERS = 8
HIDDEN = 64
CONFIG = nsa.Config(
    compress_block=16,
    compress_stride=8,
    select_block=16,
    select_count=4,
    first_blocks=0,
    local_blocks=1,
    window=16,
)

# A token is a pair of symbols, whose embeddings are added. A link is (SOURCE + a, TARGET + b), a step of the
# path is (a, BLANK), and filler is (FILLER + f, BLANK).
SOURCE, TARGET, FILLER, BLANK = NODES, 2 * NODES, 3 * NODES, 3 * NODES + FILLERS


@dataclass
class Batch:
    prompt: Tensor  # (batch, length, 2)
    path: Tensor  # (batch, LINKS): the nodes in the cycle's order
    link_positions: Tensor  # (batch, LINKS): the prompt position of the link from each node of the path


def make_batch(batch: int, length: int) -> Batch:
    path = torch.rand(batch, NODES).argsort()[:, :LINKS]
    # No link lies inside the sliding window of a path token.
    link_positions = torch.rand(batch, length - CONFIG.window).argsort()[:, :LINKS]
    prompt = make_tokens(FILLER + torch.randint(FILLERS, (batch, length)))
    links = torch.stack((SOURCE + path, TARGET + path.roll(-1, dims=1)), dim=-1)
    prompt[torch.arange(batch).unsqueeze(1), link_positions] = links
    return Batch(prompt, path, link_positions)


def make_tokens(symbols: Tensor) -> Tensor:
    return torch.stack((symbols, torch.full_like(symbols, BLANK)), dim=-1)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BLANK + 1, HIDDEN, padding_idx=BLANK)
        # At full scale, filler embeddings dominate the compressed keys and training does not converge.
        with torch.no_grad():
            self.embedding.weight[FILLER:] *= 0.1
        self.attention = nsa.NativeSparseAttention(HIDDEN, 2, 1, 32, CONFIG, rotary_base=1e8)
        self.head = nn.Sequential(nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, NODES))

    def forward(self, tokens: Tensor, cache: nsa.Cache | None = None) -> tuple[Tensor, Tensor]:
        """Returns the logits of the next node, and the blocks that each token selected."""
        x = self.embedding(tokens).sum(-2)
        attended, blocks = self.attention(x, cache=cache, return_indices=True)
        return self.head(x + attended), blocks.squeeze(-2)


def compute_block_recall(blocks: Tensor, link_positions: Tensor) -> float:
    """Returns the fraction of queries that selected the block containing their link."""
    return (blocks == link_positions.unsqueeze(-1) // CONFIG.select_block).any(-1).float().mean().item()


def train_model(model: Model, steps: int, batch: int, length: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, 3 * (1 - step / steps)))
    for step in range(1, steps + 1):
        data = make_batch(batch, length)
        # Nodes are queried in random order. In path order, the model could learn to exclude earlier nodes.
        query_indices = torch.randint(LINKS, (batch, 2 * LINKS))
        nodes, targets, link_positions = (
            t.gather(1, query_indices) for t in (data.path, data.path.roll(-1, 1), data.link_positions)
        )
        logits, blocks = model(torch.cat((data.prompt, make_tokens(nodes)), dim=1))
        logits = logits[:, length:]
        loss = nn.functional.cross_entropy(logits.mT, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0 or step == steps:
            accuracy = (logits.argmax(-1) == targets).float().mean()
            recall = compute_block_recall(blocks[:, length:], link_positions)
            print(f"step {step:4}  loss {loss:.3f}  accuracy {accuracy:4.0%}  block recall {recall:4.0%}")


@torch.inference_mode()
def generate_paths(model: Model, data: Batch) -> tuple[Tensor, Tensor]:
    """Returns the paths generated from their first nodes, and the blocks that every token selected."""
    batch, length, _ = data.prompt.shape
    cache = model.attention.new_cache(batch, length + LINKS)
    path, selections = [data.path[:, :1]], [model(data.prompt, cache)[1]]
    for _ in range(LINKS - 1):
        logits, blocks = model(make_tokens(path[-1]), cache)
        path.append(logits.argmax(-1))
        selections.append(blocks)
    return torch.cat(path, dim=1), torch.cat(selections, dim=1)


def plot_selected_blocks(blocks: Tensor, link_positions: Tensor, output_path: str) -> None:
    """Plots one sequence's selected blocks: for all queries, and enlarged for the generated ones."""
    tokens, steps = len(blocks), LINKS - 1
    selected = (blocks.unsqueeze(-1) == torch.arange(-(-tokens // CONFIG.select_block))).any(1)
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    full_axes, detail_axes = figure.subplots(1, 2)
    for axes, first, title in (
        (full_axes, 0, "Every query"),
        (detail_axes, tokens - steps, "Generated from the cache"),
    ):
        axes.imshow(
            selected, cmap=ListedColormap(["white", "lightskyblue"]), aspect="auto", interpolation="none"
        )
        axes.set(title=title, xlabel=f"block of {CONFIG.select_block} keys", ylabel="query position")
        axes.set_ylim(tokens - 0.5, first - 0.5)
        axes.locator_params(integer=True)
    (links,) = detail_axes.plot(
        link_positions[:steps] // CONFIG.select_block, range(tokens - steps, tokens), "k."
    )
    figure.legend(
        [Patch(color="lightskyblue"), links],
        ["selected block", "block that holds the query's link"],
        loc="outside lower center",
        ncols=2,
    )
    figure.savefig(output_path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=512, help="tokens in a prompt")
    parser.add_argument("--plot", default="nsa_blocks.png")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.length < LINKS + CONFIG.window:
        parser.error(f"--length must be at least {LINKS + CONFIG.window}, but is {args.length}")

    torch.manual_seed(args.seed)
    model = Model()
    train_model(model, args.steps, args.batch, args.length)

    data = make_batch(64, args.length)
    path, blocks = generate_paths(model, data)
    print("expected: ", *data.path[0].tolist())
    print("generated:", *path[0].tolist())
    print(f"{int((path == data.path).all(1).sum())} of {len(path)} generated paths match exactly")
    plot_selected_blocks(blocks[0], data.link_positions[0], args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
