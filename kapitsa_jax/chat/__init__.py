"""Conversations, templates and text: from messages to token ids and back."""
