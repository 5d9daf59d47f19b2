"""Reading the audio track of a media file through FFmpeg, and checking it against its container."""
