"""What ties the training core to a way of writing the loop. Lightning has a package of its own."""
