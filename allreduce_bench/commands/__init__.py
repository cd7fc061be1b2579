"""What each command runs and judges. `accept`, `tune` and `replay` have folders of their own."""
