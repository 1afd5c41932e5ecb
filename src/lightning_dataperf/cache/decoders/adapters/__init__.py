"""One adapter for each library that decodes pictures, audio or volumes. Each has an `install(patches, module)`."""
