"""Two tasks with real data that pip packages ship. Each gives examples to train on and others to validate on."""

import random
from pathlib import Path
from typing import Any, NamedTuple

from .digits import Question, load_digits


class Task(NamedTuple):
    train: list[Question]
    validation: list[Question]
    tile_size: int  # Below the tower's 512 pixels, so that two cores can afford many runs.

    @property
    def processor_kwargs(self) -> dict[str, Any]:
        edge = {"longest_edge": self.tile_size}
        return {"do_image_splitting": False, "size": edge, "max_image_size": edge}


def digits() -> Task:
    """scikit-learn's handwritten digits."""
    return Task(load_digits("train"), load_digits("validation"), 192)


def molecules() -> Task:
    """Small molecules of the NCI's open database, drawn by RDKit. The reply gives their rings and elements."""
    from rdkit import Chem, RDConfig, RDLogger
    from rdkit.Chem import Draw

    RDLogger.DisableLog("rdApp.*")
    lines = Path(RDConfig.RDDataDir, "NCI/first_5K.smi").read_text().splitlines()
    parsed = filter(None, (Chem.MolFromSmiles(line.split()[0]) for line in lines))
    small = list({Chem.MolToSmiles(molecule): molecule for molecule in parsed if molecule.GetNumAtoms() <= 14}.values())
    random.Random(0).shuffle(small)
    questions = []
    for molecule in small[:600]:
        elements = " ".join(sorted({atom.GetSymbol() for atom in molecule.GetAtoms()}))
        answer = f"{molecule.GetRingInfo().NumRings()}; {elements}"
        questions.append(Question(Draw.MolToImage(molecule, (256, 256)), "How many rings; which elements?", answer))
    return Task(questions[:300], questions[300:], 256)


TASKS = {"digits": digits, "molecules": molecules}
