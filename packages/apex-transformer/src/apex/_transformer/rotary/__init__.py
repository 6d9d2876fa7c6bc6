"""Rotary embedding in Apex's four layouts."""
