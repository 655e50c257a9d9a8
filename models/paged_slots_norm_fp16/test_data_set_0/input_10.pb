
Bk_norm_weightJ ‘:<d>2<R<¶>Ô>S=’:â;H>x<â>x<%?¯=