"""Reads what a model writes, in a form that is learnt from its chat template.

reader.py splits a reply, with the help of call_syntax.py and argument_types.py. reply_markers.py and call_markers.py
learn the form, and round_trip.py checks what they learnt.
"""
