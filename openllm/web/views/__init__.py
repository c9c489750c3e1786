"""What each part of the page shows, worked out from a visit. The templates only lay it out."""
