import ast
from pathlib import Path

import asr_recipe

LAYERS = [
    "kernels compiling graphs features audio files host progress errors",
    "model text",
    "data search loss",
    "recognizer inference __init__",
    "evaluate",
    "train export",
    "cli commands stages config choices sweep launch __main__",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}


def test_imports_point_down_and_hydra_stays_at_the_top():
    root, wrong = Path(asr_recipe.__file__).parent, []
    for file in root.rglob("*.py"):
        height = HEIGHT["cli" if file.stem == "__main__" else file.relative_to(root).parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package, *rest = (getattr(node, "module", None) or node.names[0].name).split(".")
                needs = HEIGHT[rest[0]] if package == "asr_recipe" and rest else 0
                if (HEIGHT["cli"] if package in ("hydra", "omegaconf") else needs) > height:
                    wrong.append(f"{file}:{node.lineno}")
    assert not wrong
