"""`mattekd distill`: from a teacher and footage to a student, by way of the trainer."""
