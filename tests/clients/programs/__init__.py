"""Programs written against other projects. `main(device, folder, with_apex)` returns findings."""
