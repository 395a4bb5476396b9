"""Results are plain xarray objects: their attributes, and their files."""

from interp.results.attrs import FORMAT_VERSION, settings_of, stamp

__all__ = ["FORMAT_VERSION", "settings_of", "stamp"]
