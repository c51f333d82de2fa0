session: rollstream worker session --drain 3
scorer: rollstream worker scorer --drain 3
sink: rollstream worker sink
web: rollstream dashboard --port $PORT
