
Bq_norm_weightJ ²<L<¾>[:?,;E<T>³:q<¨=A<…><e=Z<