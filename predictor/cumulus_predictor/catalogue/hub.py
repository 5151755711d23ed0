"""Config files from the Hugging Face hub. Weights are never fetched."""

from pathlib import Path

from cumulus.errors import InputError

_FIX = "Check the id, log in with `hf auth login` if the model is gated, or give a folder with its config.json."


def download(repository: str, filename: str) -> Path | None:
    """The file in the hub's local cache, or None if the repository has no such file."""
    try:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
    except ImportError:
        fix = "Run `pip install 'lightning-cumulus[transformers]'`, or give a folder with its config.json."
        raise InputError("model", repository, "needs the huggingface_hub package", fix) from None
    try:
        return Path(hf_hub_download(repository, filename))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        # A pipeline has no config.json, which the hub cannot confirm when it is out of reach.
        if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(
            try_to_load_from_cache(repository, "model_index.json"), str
        ):
            if filename == "config.json":
                return None
            fix = f"Run `hf download {repository} {filename}` while the hub is in reach."
            raise InputError("model", repository, f"is in the cache without its {filename}", fix) from None
        problem = f"is no folder, is not in the catalogue, and could not be read from the hub ({type(error).__name__})"
        raise InputError("model", repository, problem, _FIX) from None
