"""What has been learned from measurements, in the form in which an estimate applies it."""
