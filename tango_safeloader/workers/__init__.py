"""Starting workers and talking to them.

parent                                               worker
  context.Process.start()
    shipment: one pickle, in a segment  ----------->  child: environment, then the shipment
    launch: the fork server, or spawn                 torch's own worker loop
  channels: tasks  ----------- wire -------------->
            results <--------- wire + shelf --------  transfer, relay (logs and warnings)
"""
