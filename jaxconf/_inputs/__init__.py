"""What users pass becomes arrays here, and is checked against the rules on shapes and values."""
