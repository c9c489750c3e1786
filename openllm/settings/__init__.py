"""Every setting, declared once. The flags, the form, the API, config.json and docs/settings.md come from here."""
