B	out_scaleJ
ף;