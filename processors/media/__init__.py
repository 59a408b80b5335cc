"""One loader per medium, used by the processors, the collator and the commands."""
