gradsync_test(compression)
gradsync_test(residual)
gradsync_test(topk)
