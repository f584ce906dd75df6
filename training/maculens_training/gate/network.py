"""The gate: from the trunk's summary, a classifier of what is wrong, and a distance."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maculens.datasets.artefacts import Arrays
from maculens_training.gate.defects import DEFECTS
from maculens_training.gate.examples import QUESTIONS
from maculens_training.model.loss import binary_loss
from maculens_training.recipes.schema import Recipe

AXES = 256
STEPS = 3000
FOREIGN, POOR, CATARACT, DISC = range(len(QUESTIONS))


class Gate(nn.Module):
    """Its scores are in the order of `checks.unfitted_checks`."""

    def __init__(self, size: int, recipe: Recipe) -> None:
        super().__init__()
        assert recipe.gate
        self.settings, self.colour = recipe.gate, recipe.preprocessing.mode == "RGB"
        main = min(AXES, size - 1)
        self.mean, self.spread = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))
        self.axes, self.variances = nn.Buffer(torch.zeros(size, main)), nn.Buffer(torch.ones(main))
        self.faint = nn.Buffer(torch.ones(1))
        outputs = len(QUESTIONS) + len(DEFECTS[recipe.modality])
        self.dropout = nn.Dropout(0.2)
        self.classifier = nn.Sequential(
            nn.Linear(size + 1, 128), nn.ReLU(), nn.Linear(128, outputs)
        )

    def learn_the_familiar(self, summaries: Tensor) -> None:
        self.mean[:], self.spread[:] = summaries.mean(0), summaries.std(0) + 1e-4
        scaled = (summaries - self.mean) / self.spread
        variances, axes = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
        # Only the main axes are stored. The others are too faint to estimate, and count alike.
        main = len(self.variances)
        self.faint[:] = variances[:-main].mean().clamp(min=0) + 0.1
        self.axes[:], self.variances[:] = axes[:, -main:], variances[-main:].clamp(min=0) + 0.1

    def logits(self, summary: Tensor, fineness: Tensor) -> Tensor:
        """One for each question, and then one for each defect, to name what makes it poor."""
        scaled = self.dropout(((summary - self.mean) / self.spread).clamp(-6, 6))
        logits: Tensor = self.classifier(torch.cat([scaled, 8 * (fineness - 0.7)], 1))
        return logits

    def forward(self, summary: Tensor, fineness: Tensor) -> Tensor:
        logits = self.logits(summary, fineness)
        foreign, poor, cataract, disc = logits[:, : len(QUESTIONS)].split(1, 1)
        defects = logits[:, len(QUESTIONS) :]
        scaled = (summary - self.mean) / self.spread
        along = (scaled @ self.axes).square()
        rest = (scaled.square().sum(1, True) - along.sum(1, True)).clamp(min=0)
        distance = ((along / self.variances).sum(1, True) + rest / self.faint) / scaled.shape[1]
        far = (distance + 1e-9).log() / 2
        # Florid disease can look foreign to the classifier, yet it lies among the familiar.
        # The likeliest defect scores what `poor` does, and a likely cataract a little more.
        scores = [foreign + 3 * far, poor + defects - defects.amax(1, True), far]
        if self.settings.cataract:
            scores.append(poor + cataract.clamp(max=0.01))
        if self.settings.finds_disc:
            scores.append(disc)
        if self.settings.unknown_margin:
            scores.append(far)  # under a lower limit than the one that refuses
        if self.colour:  # scaled to outweigh the other scores, and so to name the cause
            red, green, blue = summary[:, :3].split(1, 1)
            scores.append(50 * (blue - red) / (blue + red + 0.05))
            scores.append(50 * (green - blue) / (red + 0.005))
        return torch.cat(scores, 1)


def fit_gate(examples: Arrays, recipe: Recipe) -> Gate:
    torch.manual_seed(recipe.schedule.seed)
    names = ("summary", "fineness", "answers", "weights", "defect")
    summaries, fineness, answers, weights, defects = (torch.tensor(examples[n]) for n in names)
    gate = Gate(summaries.shape[1], recipe)
    gate.learn_the_familiar(summaries[(answers[:, FOREIGN] == 0) & (defects < 0)])
    optimiser = torch.optim.AdamW(gate.parameters(), 2e-3, weight_decay=0.5)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        drawn = torch.randint(len(summaries), (128,))
        asked, named = gate.logits(summaries[drawn], fineness[drawn]).tensor_split(
            [len(QUESTIONS)], 1
        )
        loss = len(QUESTIONS) * binary_loss(asked, answers[drawn], 0.005, weights[drawn])
        naming = F.cross_entropy(named, defects[drawn], ignore_index=-1, reduction="sum")
        (loss + naming / len(drawn)).backward()
        optimiser.step()
        optimiser.zero_grad()
        decay.step()
    return gate.eval()
