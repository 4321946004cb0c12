"""All that runs in the template, a keeper or a trial. Private to Sweeper."""
