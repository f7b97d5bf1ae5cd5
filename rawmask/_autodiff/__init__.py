"""Reverse-mode differentiation. It knows no loss."""
