"""The backend that trains by calling a user's function or running a user's command."""
