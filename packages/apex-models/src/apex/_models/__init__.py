"""What `apex.fuse` knows of transformers, timm and PEFT. Private."""
