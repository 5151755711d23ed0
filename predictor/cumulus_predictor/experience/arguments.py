"""Tells a script's arguments that scale its memory from those that cannot matter, and from all the others."""

import re
from collections.abc import Sequence

BATCH = re.compile(r"(.*_)?(batch|batch_?size|bs|bsz|mbs)")
_EXTENT = re.compile(r"(.*_)?(seq(uence)?_len(gth)?|max_len(gth)?|context_length|cutoff_len|resolution|im(age|g)_size)")
_HARMLESS = re.compile(r"(.*_)?(seed|lr|learning_rate|weight_decay|warmup_(steps|ratio))|output_dir|run_name")
_COUNT = re.compile(r"[1-9][0-9]{0,8}")


def split(words: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    """The words without the values of sizes and of harmless options, and the sizes by name.

    >>> split(["--batch-size", "8", "optim.lr=3e-4", "--layers", "2"])
    (['--batch-size', 'optim.lr', '--layers', '2'], {'batch_size': 8})
    """
    rest, sizes, index = [], {}, 0
    while index < len(words):
        option, equals, value = words[index].partition("=")
        is_apart = not equals and option.startswith("-") and index + 1 < len(words)
        value = words[index + 1] if is_apart else value
        name = re.sub("[-.]", "_", option.lstrip("-+").lower())
        is_size = bool((BATCH.fullmatch(name) or _EXTENT.fullmatch(name)) and _COUNT.fullmatch(value))
        is_harmless = bool(_HARMLESS.fullmatch(name) and value and not value.startswith("-"))
        if is_size:
            sizes[name] = int(value)  # A later one overrides, as a sweep's does.
        rest.append(option if is_size or is_harmless else words[index])
        index += 1 + (is_apart and (is_size or is_harmless))
    return rest, sizes
