"""What a fit holds beyond Lightning's checkpoint: taking it down, and putting it back."""
