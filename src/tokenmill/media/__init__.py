"""Images and videos: from a URL or a file to pixels with a place in the prompt. No torch."""
