"""The pack operator."""
