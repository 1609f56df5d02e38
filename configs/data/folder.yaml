# Image files, decoded lazily. docs/data.md lists the layouts.
source: folder
