"""One adapter for each library that decodes images. Each has an `install(patches, module)`."""
