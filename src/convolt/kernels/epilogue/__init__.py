"""Element-wise functions, and how any kernel applies them as it loads or stores."""
