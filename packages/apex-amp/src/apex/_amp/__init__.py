"""The implementation behind `apex.amp` and `apex.fp16_utils`. Private."""
