"""All that runs on the robot: preprocessing, the network and recurrent sampling."""
