"""What every trained model does: score, calibrate, save and load."""
