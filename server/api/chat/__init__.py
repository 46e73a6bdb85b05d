"""What all chat APIs share: a conversation, and the prompt that is made from it."""
