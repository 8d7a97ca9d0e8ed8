"""Migration of results in storage format 1, which release 0.2.0 wrote. Files are never modified."""

import re

FORMAT_VERSION = 2

# For each experiment, substitutions in the text of its tables and of its JSON settings.
SUBSTITUTIONS = {
    "malware": {
        r"\bspread\b": "logit_std",
        r"\bcaught_by_": "recall_by_",
        r'("thresholds": \[[^,]+),[^,]+,[^,]+,[^,]+': r"\1",
    },
    "single-pass": {
        r"\brival\b": "baseline",
        "softmax doubt": "softmax baseline",
        '"(input|frame)s"': r'"\1_count"',
        '"timed"': '"timed_input_count"',
        '"reference"': '"reference_draws"',
        r"Dense\((.*), rate=(.*), normalised=": r"MlpArchitecture(\1, dropout_rate=\2, batch_norm=",
    },
}


def migrate_text(text: str, experiment: str) -> str:
    """Convert a table's CSV, or its settings' JSON, from format 1 to `FORMAT_VERSION`."""
    for pattern, replacement in SUBSTITUTIONS.get(experiment, {}).items():
        text = re.sub(pattern, replacement, text)
    return text
