"""What a name says: whether more of a metric is better, and whether a parameter is a seed."""

from __future__ import annotations

import re
from typing import Literal

Direction = Literal["minimize", "maximize"]

_LESS_IS_BETTER = re.compile(
    r"(?!gloss)\w*loss(es)?|err(or)?s?|r?msl?e|mae|s?mape|nll|b?ce|xent|ppl|perplexity|bp[bcd]"
    r"|[wce]er|fid|lpips|brier|regret|latency"
)
_MORE_IS_BETTER = re.compile(
    r"acc(uracy)?|top|au(c|roc|prc?)|rocauc|m?ap|m?iou|dice|jaccard|psnr|ssim|recall|precision|f1|r2"
    r"|fscore|sensitivity|specificity|(sacre)?bleu|chrf|rouge(l|lsum)?|meteor|cider|ndcg|mrr|kappa"
    r"|mcc|matthews|pearsonr?|spearmanr?|rew(ards?)?|returns?|success|throughput"
)
_SEED = r"(?i)((?<![a-z])|random|manual|rng)seed(.everything)?$|random.?state$"
_REVERSES = re.compile(r"neg(ative)?|minus|inv(erse)?|drop|gap|diff|std|reduction|improvement")
"""With one of these words, the others no longer say which way is better."""


def _words(name: str) -> set[str]:
    """`val/mIoU`, `evalAccuracy` and `top1` hold the words `miou`, `accuracy` and `top`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower()
    words = re.findall(r"[a-z0-9]+", spaced)
    return {*words, *(word.rstrip("0123456789") for word in words)}


def direction_of(metric: str) -> Direction | None:
    """None unless the name is plain. In a name such as `dice_loss`, the loss counts."""
    words = _words(metric)
    if any(map(_REVERSES.fullmatch, words)):
        return None
    if any(map(_LESS_IS_BETTER.fullmatch, words)):
        return "minimize"
    return "maximize" if any(map(_MORE_IS_BETTER.fullmatch, words)) else None


def is_seed(name: str) -> bool:
    """Such as `seed`, `train.seed`, `--random-seed` or `random_state`, but not `n_seeds`."""
    return bool(re.search(_SEED, name))
