"""The report as one HTML page. Its template, style and scripts are the other files in this folder."""
