# Writes expected_survival.tsv. Run from the repository's root: Rscript tests/evaluation/risk/expected_survival.R
library(survival)
d <- read.delim("tests/reference/survival.tsv.gz")
row <- seq_len(nrow(d)) - 1
d$ending <- factor(ifelse(d$event == 1, 1, ifelse(row %% 3 == 0, 2, 0)), 0:2)
d$entry <- d$years * (row %% 4) / 4
d$family <- row %/% 3
out <- list()
for (time in c(2, 5.25, 8)) {
  curves <- list(
    plain = survfit(Surv(years, event) ~ 1, d),
    entry = survfit(Surv(entry, years, event) ~ 1, d, id = row, robust = TRUE),
    families = survfit(Surv(years, event) ~ 1, d, cluster = family),
    competing = survfit(Surv(years, ending) ~ 1, d),
    competing_entry = survfit(Surv(entry, years, ending) ~ 1, d, id = row)
  )
  for (name in names(curves)) {
    at <- summary(curves[[name]], times = time)
    out[[paste(name, time)]] <- if (is.null(at$pstate)) c(1 - at$surv, at$std.err) else c(at$pstate[2], at$std.err[2])
  }
}
predictors <- list(
  covariates = predict(coxph(Surv(years, event) ~ age + sex + site, d)),
  score = d$prs,
  full = predict(coxph(Surv(years, event) ~ age + sex + site + prs, d))
)
for (time in c(5.25, 8)) for (model in names(predictors)) {
  d$x <- round(predictors[[model]], 10)
  uno <- concordance(Surv(years, event) ~ x, d, reverse = TRUE, timewt = "n/G2", ymax = time)
  out[[paste("uno_c_index", model, time)]] <- c(uno$concordance, sqrt(uno$var))
  for (name in c("time_auc", "competing_time_auc")) {
    d$w <- if (name == "time_auc") rttright(Surv(years, event) ~ 1, d, times = time) else rttright(Surv(years, ending) ~ 1, d, times = time)
    auc <- concordance(as.numeric(event == 1 & years <= time) ~ x, d[d$w > 0, ], weights = w)
    out[[paste(name, model, time)]] <- c(auc$concordance, sqrt(auc$var))
  }
}
values <- signif(do.call(rbind, out), 12)
write.table(data.frame(name = names(out), estimate = values[, 1], standard_error = values[, 2]),
            "tests/evaluation/risk/expected_survival.tsv", sep = "\t", quote = FALSE, row.names = FALSE)
