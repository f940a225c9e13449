"""Public data, fetched once into the user's cache and checked against a checksum."""

from __future__ import annotations

import os
from pathlib import Path

from truelift.feedback import InputError

# For each name: the file, its address and its checksum.
FILES = {
    "hillstrom": (
        "hillstrom.csv",
        "http://www.minethatdata.com/Kevin_Hillstrom_MineThatData_E-MailAnalytics_DataMiningChallenge_2008.03.20.csv",
        "sha256:0e5893329d8b93cefecc571777672028290ab69865718020c78c7284f291aece",
    ),
    "criteo": (
        "criteo-research-uplift-v2.1.csv.gz",
        "https://github.com/jszymon/uplift_sklearn_data/releases/download/Criteo/criteo-research-uplift-v2.1.csv.gz",
        "sha256:2716e1bf0fd157a93b5bf86924d9088419dfbac2022c6cd90030220634f616dc",
    ),
    "ml-1m": (
        "ml-1m.zip",
        "https://files.grouplens.org/datasets/movielens/ml-1m.zip",
        "md5:c4d9eecfca2ab87c1945afe126590906",
    ),
    "ml-100k": (
        "ml-100k.zip",
        "https://files.grouplens.org/datasets/movielens/ml-100k.zip",
        "md5:0e33842e24a9c977be4e0107933c0723",
    ),
}


def fetch(name: str) -> Path:
    """Find a public data set, and download it if need be. Each has its own terms of use.

    Args:
        name: `hillstrom`, `criteo`, `ml-1m` or `ml-100k`.

    Returns:
        Its path, in the folder that `TRUELIFT_DATA` names or else in the user's cache.

    Examples:
        >>> log = pl.read_csv(tl.fetch("hillstrom"))  # doctest: +SKIP
    """
    import pooch

    if name not in FILES:
        raise InputError(f"There is no data set {name!r}. Choose from {', '.join(FILES)}.")
    file, address, checksum = FILES[name]
    folder = Path(os.environ.get("TRUELIFT_DATA") or pooch.os_cache("truelift"))
    try:
        return Path(pooch.retrieve(address, checksum, fname=file, path=folder))
    except (OSError, ValueError) as error:
        reason = "its checksum is wrong" if isinstance(error, ValueError) else type(error).__name__
        raise InputError(
            f"Cannot fetch {address} ({reason}). Download it yourself, as {folder / file}."
        ) from error
