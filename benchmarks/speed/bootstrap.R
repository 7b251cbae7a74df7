# Rscript bootstrap.R TABLE TRAIT REPLICATES: what the score adds to the covariates, and a bootstrap of it.
# Writes peer.tsv, with the estimate and the seconds that the replicates took.
invisible(compiler::enableJIT(0))  # Or the timed replicates pay for compiling, and that is scaled up.
arguments <- commandArgs(TRUE)
samples <- read.delim(arguments[1])[-1]
covariates <- c("age", "sex", paste0("axis", 1:10))

accuracy <- switch(arguments[2],
  height = function(data, terms) summary(lm(reformulate(terms, "height"), data))$r.squared,
  t2d = function(data, terms) {
    predictor <- glm(reformulate(terms, "t2d"), binomial, data)$linear.predictors
    as.numeric(pROC::auc(data$t2d, predictor, direction = "<", levels = 0:1))
  },
  cad = function(data, terms) {
    model <- reformulate(terms, quote(survival::Surv(cad_years, cad_event)))
    survival::coxph(model, data)$concordance[["concordance"]]
  }
)
added <- function(data) accuracy(data, c(covariates, "score")) - accuracy(data, covariates)
# Indexing the data frame itself would spend time on making its row names unique.
resampled <- function() list2DF(lapply(samples, `[`, sample.int(nrow(samples), replace = TRUE)))

estimate <- added(samples)
seconds <- system.time(replicate(as.integer(arguments[3]), added(resampled())))[["elapsed"]]
write.table(data.frame(estimate, seconds), "peer.tsv", sep = "\t", row.names = FALSE)
