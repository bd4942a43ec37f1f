# FORWARD
from tff_algos.methods.lss.method import build_lss as build_lss  # FORWARD
from tff_algos.methods.lss.method import build_lss_client_work as build_lss_client_work  # FORWARD
