"""What a column is, and the one conversion of any input to the values that models were trained on."""
