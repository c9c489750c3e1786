"""Every setting, declared once. The flags, the form, the API, config.json and docs/settings.md come from here."""

from openllm.settings.asked import DEMO, PRESETS, Settings
from openllm.settings.declaration import flag
from openllm.settings.groups import DEFAULT_DATA, SIZES, DataSettings, ModelSettings, OptimizerSettings
from openllm.settings.resolved import Batching, Schedule
from openllm.settings.stored import make_settings

__all__ = [
    "DEFAULT_DATA",
    "DEMO",
    "PRESETS",
    "SIZES",
    "Batching",
    "DataSettings",
    "ModelSettings",
    "OptimizerSettings",
    "Schedule",
    "Settings",
    "flag",
    "make_settings",
]
